# How questions about roads are put. Lists of phrases are separated by commas, and the longest
# phrase that fits is taken. A plural in -s needs no entry of its own.

# Phrases that are read as their key.
terms:
  road: road, street, roadway, rd, rod, avenue, boulevard, thoroughfare, carriageway, segment,
    road segment, street segment, road section, stretch of road, piece of road, bit of road,
    section of road, centerline, centreline, center line, centre line, polyline, line, stretch
  road network: network, road network, street network, road system, street grid, road graph, graph
  junction: junction, intersection, crossroad, cross road, crossing, fork, t junction, y junction,
    t intersection, road junction, road intersection, street intersection, road crossing,
    meeting point, branch point, branching point, three way, four way, 3 way, 4 way, jct, node
  connected: connected, connect, connecting, connectivity, connectedness, interconnected, joined,
    joined up, join up, linked, linked up, link up, attached, reachable, contiguous, continuous,
    disconnected, unconnected, isolated, cut off, detached, unreachable, fragmented, disjoint,
    in one piece, broken up, broken into, stranded, hang together, tie into, tied into
  how many: how many, howmany, number of, no of, num, amount of, a lot of, lots of
  how long: how long, howlong, how lengthy, how much
  show: show, display, list, highlight, mark, locate, plot, sketch, map out, overlay, point out,
    point to, point me to, pinpoint, identify, extract, give, provide, return, output, print, find,
    detect, pick out, enumerate, indicate, digitize, digitise, vectorize, vectorise, name the
  coordinates: coordinates, coordinate, coord, position, location, vertices, vertex, endpoint, xy,
    end point, geometry, layout, located, positioned, situated
  each other: each other, one another, eachother, the others, the rest, the other
  meet: meet, intersect, run into, come together, merge, converge, cross each other, criss cross,
    cross one another, cross over, branch, branch off, meet up
  piece: piece, component, cluster, group, island, fragment, bit, chunk, subnetwork, subgraph
  where: where, whereabouts, wheres
  what: what, whats, wat, wht, which
  how: how, hw, hows
  image: image, tile, picture, photo, photograph, pic, img, scene, view, frame, shot, area, imagery,
    patch, chip, region, aerial, aerial image, aerial photo, aerial view, satellite image, file,
    tile in view, current view, current tile, place of interest, neighbourhood, neighborhood
  whole: whole image, entire image, full image, complete image, whole scene, entire scene,
    full scene, whole picture, entire picture, full picture, whole photo, entire photo, whole map,
    entire map, full map, whole area, entire area, whole file, entire file, whole thing,
    whole region, entire region, whole mosaic, whole raster, all of the image, all of the scene,
    image as a whole, scene as a whole, all tiles, all the tiles, every tile, image wide,
    scene wide, overall image, overall scene, not just this tile, not only this tile, zoom out
  total: total, in total, altogether, overall, in all, all told, all together, combined, everywhere,
    put together, added up, added together, whole tile, entire tile, full tile, whole view
  it: it, its, that one, this one, the same one, that route, this route
  it road: that road, this road, that street, this street, same road
  they: they, them, their, those, these, ones
  and: and, also, what about, how about, wbu, same for, same question for, same but, same thing for,
    same again for, now do, plus, "&"
  not: not, no, never, non, dont, doesnt, isnt, arent, cant, cannot, wont, didnt, havent, none
  except: except, except for, excluding, exclude, not counting, not including, ignoring, ignore,
    apart from, aside from, other than, besides, without, outside, outside of, avoiding, avoid,
    leaving out, leave out, without using, without counting, anywhere but, everywhere but,
    everywhere except, anywhere except, staying off
  forget: forget, forget about, never mind, nevermind, not need, no need, not want, not care,
    not asking, not interested, not mean, do not tell, do not give, do not list,
    not bother, do not show,
    dont need, dont want, dont care, dont tell, dont give, dont list, didnt ask, not ask, skip
  ",": but, just, instead, i mean, i meant, rather
  ", not": rather than, instead of
  above: more than, over, at least, greater than, exceed, exceeding, above
  below: less than, fewer than, under, at most, below, up to
  longer: longer than
  shorter: shorter than
  longest: longest, longer, furthest, farthest, lengthiest, greatest length, maximum length, max length, most long
  shortest: shortest, shorter, least long, minimum length, min length, tiniest
  route: route, routing, shortest route, shortest way, shortest path, shortest drive, best route,
    best way, quickest, fastest, quickest way, fastest way, shortest distance, itinerary
  "1": single, a single, only one, exactly one, than one
  "2": two, a couple of
  "3": three
  "4": four
  "5": five
  "6": six
  "10": ten
  "20": twenty
  "50": fifty
  "100": hundred, a hundred, one hundred
  2 th: second, 2 nd
  2 th longest: next longest
  2 th shortest: next shortest
  3 th: third, 3 rd
  4 th: fourth
  top: top, upper, up top
  bottom: bottom, lower
  left: left, left hand, lefthand
  right: right, right hand, righthand
  middle: middle, centre, center, central
  edge: edge, border, boundary, boundaries, margin
  north: north, northern
  south: south, southern
  east: east, eastern
  west: west, western
  north east: northeast, northeastern, ne
  north west: northwest, northwestern, nw
  south east: southeast, southeastern, se
  south west: southwest, southwestern, sw
  top left: topleft
  top right: topright
  axis=north-south: vertical, vertically, up and down, northbound, southbound, northward, southward,
    n s
  axis=east-west: horizontal, horizontally, side to side, eastbound, westbound, eastward, westward,
    e w
  axis=diagonal: diagonal, diagonally
  end=dead: dead end, deadend, dead ended, dead ending, cul de sac, culs de sac, culdesac, stub,
    no through road, blind alley, loose end, dangling end, dangling, dangle, no exit, no outlet,
    go nowhere, goes nowhere, going nowhere, lead nowhere, leads nowhere, leading nowhere,
    not go anywhere, middle of nowhere, not lead anywhere, end abruptly, ends abruptly, peter out, peters out
  status=missing: missing, miss, missed, missing from, unmapped, new, newly, left out, lack, lacking,
    not mapped, not yet mapped, not been mapped, need adding, needs adding, to be added, to add,
    i add, we add, uncharted, absent, omitted, omit, overlooked, extra, out of date, up to date
  status=known: known, mapped, already mapped, existing, already known, already have, already has
  status=unseen: unseen, no longer exist, no longer there, no longer visible, gone, disappeared,
    vanished
  my map: my map, our map, known map, existing map, current map, reference map, base map, my data,
    our data, osm, openstreetmap, open street map, my file, my layer, my dataset, my known map
  class=motorway: motorway, freeway, expressway, interstate, autobahn
  class=trunk: trunk
  class=primary: primary
  class=secondary: secondary
  class=tertiary: tertiary
  class=residential: residential, living street
  class=unclassified: unclassified
  class=service: service, alley, alleyway
  class=track: track, cart track, farm track
  class=main: main, major, highway, arterial
  class=minor: minor, local, side road, side street, back road, back street
  surface=paved: paved, asphalt, asphalted, tarmac, tarmacked, tarred, concrete, sealed, surfaced,
    paving stones, sett, cobblestone
  surface=unpaved: unpaved, dirt, gravel, unsealed, unsurfaced, unmade, dirt track, compacted,
    fine gravel
  of=class: class, classes, type, kind, sort of, category, categories, classification, classify,
    classified, classed, highway type, highway class, highway tag, road type, road class
  of=surface: surface, surfacing, made of, made from, material, paving, paved with, pavement type
  of=lanes: lane, laned, lane count, lane number
  unit=m: m, metre, meter
  unit=km: km, kilometre, kilometer
  unit=mi: mi, mile
  unit=ft: ft, feet, foot
  unit=px: px, pixel
  unit=lonlat: longitude, latitude, lon, lat, lng, lat long, long lat, lonlat, latlon, gps,
    geographic, geographical, wgs 84, real world, longitude and latitude, latitude and longitude

  # Something else that an image may show. A following "it" or "they" means that thing.
  THING: car, vehicle, truck, lorry, lorries, bus, buses, van, bike, bicycle, cyclist, boat, ship,
    plane, train, people, person, pedestrian, animal, cow, dog, building, house, home, roof,
    rooftop, school, church, hospital, factory, warehouse, shop, store, mall, farm, barn, stadium,
    station, airport, runway, tower, structure, tree, forest, wood, woodland, grass, lawn, garden,
    yard, park, field, crop, farmland, vegetation, greenery, land, ground, terrain, landscape, soil,
    sand, rock, hill, mountain, desert, river, stream, creek, canal, lake, pond, pool, sea, coast,
    beach, water, cloud, shadow, sun, sky, fire, smoke, railway, railroad, rail, tram, train track,
    railway track, railroad track, rail track, railway line, rail line, train line, power line,
    tree line, tennis court, court, pitch, running track, bridge, tunnel, overpass, underpass,
    flyover, ramp, roundabout, traffic circle, car park, parking, parking lot, driveway, sidewalk,
    pavement, footpath, footway, trail, bike lane, cycle lane, bus lane, bike path, cycle path,
    crosswalk, cross walk, zebra crossing, pedestrian crossing, level crossing, sign, stop sign,
    bus stop, traffic light, light, street light, streetlight, lamp, signal, pole, fence, wall,
    barrier, median, shoulder, kerb, curb, verge, ditch, marking, lane marking, white line,
    yellow line, painted line, pothole, crack, puddle, accident, crash, debris, solar panel, panel,
    city, town, village, country, county, state, block, residential area, residential building,
    new building, object, landmark, joke, poem, story, book, song, word, neural network, weather,
    season, day, night, year, date, world, earth, moon, what time,
    how much time, travel time, hour, minute
  # Something else to know about a road. A following "it" or "they" still means the road.
  QUALITY: wide, width, wider, widest, broad, narrow, narrower, narrowest, thick, thin, colour, color,
    coloured, colored, grey, gray, black, white, red, green, blue, brown, yellow, dark, bright,
    flood, flooded, flooding, underwater, under water, wet, dry, snow, snowy, ice, icy, mud, muddy,
    covered, hidden, shaded, lit, blocked, closed, open, passable, clear of, damage, damaged,
    broken, condition, quality, repair, maintained, smooth, rough, bumpy, good, bad, worst, safe,
    safety, dangerous, busy, busiest, quiet, traffic, congested, jam, parked, speed, fast, slow,
    speed limit, one way, two way, toll, private, public, name, named, called, old, age, oldest,
    newest, newly built, look new, looks new, new or old, built, build, construction, roadwork,
    road work, owner, own, cost, steep, slope, flat, uphill, downhill, elevation, high, height,
    tall, deep, curved, curve, curvy, bend, winding, straight, straightest, parallel, loop, rural,
    urban, suburban, take to, it take, that take, taken, why, who, when, what is a, what is an,
    whats a, what are you, where is this, where am i, where are we, mean by, meaning, define,
    definition, explain, difference, look like, describe, description, resolution, usually,
    typically, square, divided, percent, percentage, how much of the image

# Phrases that change nothing.
asides: please, pls, plz, kindly, thanks, thank you, thx, cheers, hi, hello, hey, ok, okay, alright,
  all right, great, cool, nice, fine, perfect, good morning, got it, sorry, oops, wait, hmm, um, uh,
  oh, ah, well, so, now, then, again, yes, yeah, nope, yes or no, or not, true or false, correct,
  is that right, am i right, right now, right here, right there, actually, really, exactly, precisely,
  roughly, approximately, approx, about, around, basically, honestly, simply, quickly, quick, briefly,
  only, even, still, yet, already, currently, maybe, perhaps, probably, possibly, mostly, mainly,
  predominantly, largely, definitely, at all, ever, generally, general, in general, patch of land, piece of land, anyway, by the way, btw, first, finally, lastly, too,
  as well, quick question, question, one more thing, out of curiosity, curious, i wonder,
  i was wondering, wondering, i want to know, i would like to know, i need to know, i would like,
  i want, i need, let me know, can not tell, tell me, tell us, say, for me, for us, if you can, if any, if so,
  do you know, do you think, would you say, you think, you reckon, i think, i guess, i suppose,
  i assume, i bet, can you, could you, would you, will you, can u, would you mind, are you able to,
  is it possible to, possible, is it true that, am i right that, go ahead and, help me, let us, lets,
  try to, check, confirm, verify, report, calculate, compute, work out, estimate, determine,
  figure out, find out, look, looking, take a look, focus on, visible, present, shown, in sight,
  in view, here, down there, up there, over there, over here, out there, anywhere, somewhere,
  half, halves, quarter, quadrant, corner, portion, sector, hand, distinct, individual, different,
  actual, proper, real, exact, rough idea, straight line, as the crow flies, by car, by road,
  on foot, are left, left over, of some kind, of any kind, any kind of, some kind of, any sort of,
  any sign of, evidence of, we are looking at, are we looking at, the model, you drew, you found

# Words that give a sentence its shape, but do not tell one kind of question from another.
grammar: a, an, the, this, that, some, any, all, each, every, both, either, is, are, am, be, been, being,
  was, were, r, do, does, did, has, have, had, got, can, could, would, will, should, might, there,
  theres, i, im, me, my, we, us, our, you, u, your, of, in, on, at, to, for, with, by, into, onto,
  within, inside, among, along, across, through, throughout, near, nearest, closest, close, toward,
  as, or, if, whether, than, up, out, side, part, section, one, see, seen, spot, notice, make out,
  contain, include, exist, appear, seem, lie, found, detected, drawn,
  know, using, use, pass, passes, passing, touch, touches, touching, run, running, go, goes,
  going, point, spotted, anything, something, it, they, and, not, image, total, away, ago, pick up, th, get, time, place

# Each kind of question, in a few wordings. The language model reads the rest by their likeness.
wordings:
  presence:
    - Is there a road?
    - Does a road cross this tile?
    - Is there a road network?
    - Is this place roadless?
    - Is the tile free of roads?
    - Is there anything like a road?
    - Is there anything resembling a road?
    - Is there somewhere to drive?
    - Is anything drivable?
    - Is there road access?
    - Does a road reach the edge?
    - Does a road leave the tile?
  count:
    - How many roads are there?
    - How many?
    - How many roads did you find?
    - How many roads did you draw?
    - How many separate roads?
    - Give me the total of separate roads.
    - How many roads cross this tile?
    - How many roads reach the edge?
    - How many roads leave the tile?
    - How many roads enter the tile?
    - How many roads make up the network?
    - Count the roads.
    - Count them.
    - Give me a count of the roads.
    - What is the road count?
    - What is the number of roads?
    - What is the number?
    - Tally the roads.
    - Quantify the roads.
    - Are there 3 roads?
    - Are there more than 3 roads?
    - Are there fewer than 3 roads?
    - Are there many roads?
    - Is it one road or several?
    - Are there multiple roads?
  where:
    - Where are the roads?
    - Where?
    - Where are the roads located?
    - Where is it located?
    - Where can I find the roads?
    - Where does the road start and end?
    - Where does it begin?
    - Where does it end?
    - Where does the road lead?
    - Where do the roads leave the tile?
    - Which roads are there?
    - Which roads reach the edge?
    - What are the coordinates of the roads?
    - What are their coordinates?
    - Road coordinates
    - Coordinates
    - Show me the roads.
    - Show me.
    - Show me where the roads are.
    - Show me where.
    - Show the road network.
    - Show the coordinates of the roads.
    - Show their coordinates.
    - Map the roads.
  trace:
    - Trace the road.
    - Trace it.
    - Trace the road starting from 1,2.
    - Follow the road.
    - Follow it from 1,2.
    - Draw the road.
    - Draw it.
    - Outline the road.
    - Start the pen at 1,2.
    - Start tracing at 1,2.
    - Start drawing from 1,2.
  length:
    - How long is the road?
    - How long?
    - How long is the road network?
    - How long are the roads on average?
    - How long is the road from end to end?
    - How much road did you find?
    - What is the length of the roads?
    - What is its length?
    - What is the length of the road network?
    - What is the average road length?
    - What is the mean length?
    - What is the extent of the roads?
    - Road length
    - Length
    - Give me the length of the roads.
    - Sum the lengths of the roads.
    - Add up the road lengths.
    - How far does the road run?
    - How far does it extend?
    - What distance do the roads cover?
    - Measure the roads.
    - Measure it.
    - What do the roads measure?
    - What is the road mileage?
    - How short is it?
    - How big is the road network?
  heading:
    - Which way does the road run?
    - Which way does it go?
    - Which direction does the road run?
    - Which direction?
    - What direction is it heading?
    - Which way is the road headed?
    - Which way does it face?
    - What is the heading of the road?
    - What is its heading?
    - What is the bearing of the road?
    - What is its compass bearing?
    - What is the orientation of the roads?
    - How are the roads oriented?
    - How is it aligned?
    - What angle does the road run at?
    - What is its azimuth in degrees?
    - Which way do most roads run?
    - What is the dominant direction of the roads?
    - Road direction
  junctions:
    - Are there any junctions?
    - How many junctions are there?
    - Count the junctions.
    - What is the junction count?
    - Where are the junctions?
    - Which junctions are there?
    - Show me the junctions.
    - What are the coordinates of the junctions?
    - Are there more than 3 junctions?
    - How many junctions does the road have?
    - How many junctions are in the network?
    - How many roads meet at the junction?
    - How many arms does the junction have?
    - Which junction has the most roads?
    - Which is the biggest junction?
    - Do any roads meet?
    - Do they meet?
    - Do the roads meet each other?
    - Where do the roads meet?
    - Where do they meet?
    - Where do 3 or more roads meet?
    - Where do roads cross?
    - Where do the roads join?
    - In how many places do roads meet?
    - Count the places where roads meet.
    - Does the road split?
  dead_ends:
    - Do any roads stop?
    - Does any road end?
    - Which roads stop suddenly?
    - How many roads come to an end?
    - How many roads end without joining another?
    - Where do roads terminate?
    - Does it come to a stop?
    - Where would I have to turn back?
  connected:
    - Are the roads connected?
    - Are they connected?
    - Are the roads connected to each other?
    - Is it connected to the rest?
    - Is the network connected?
    - Is the network fully connected?
    - Is everything connected together?
    - Is any road connected to the rest of the network?
    - Which roads are connected?
    - How many roads are connected?
    - How connected is the network?
    - Do they join?
    - Do all the roads join together?
    - Does any road not join the others?
    - Do the roads link together?
    - Do the roads form one network?
    - Do the roads form a single network?
    - Is it one network or several?
    - How many networks are there?
    - How many separate networks are there?
    - How many connected components are there?
    - How many pieces is the network in?
    - How many separate groups of roads are there?
    - Is the network split into separate pieces?
    - Are there gaps in the network?
    - Is any road separate from the others?
    - Can I get from any road to any other?
    - Can I drive from every road to every other road?
    - Can I drive between any two roads?
    - Can you reach every road from any other?
  route:
    - Route
    - Route from 1,2 to 3,4
    - What is the route from 1,2 to 3,4?
    - What is the route between them?
    - Is there a road route between them?
    - Show me the route.
    - Plan a route.
    - Plan a trip across the tile.
    - How long is the route?
    - How long is the route from 1,2 to 3,4?
    - How do I get from 1,2 to 3,4?
    - How would I drive from 1,2 to 3,4?
    - Can I get from 1,2 to 3,4?
    - Can I drive from 1,2 to 3,4?
    - Can I travel from one side to the other?
    - Can I walk from 1,2 to 3,4?
    - Can I reach 3,4 from 1,2?
    - Is there a way from 1,2 to 3,4?
    - Is there a path between 1,2 and 3,4?
    - How far is it from 1,2 to 3,4?
    - How far is it?
    - What is the distance between 1,2 and 3,4?
    - What is the driving distance from 1,2 to 3,4?
    - Give me directions from 1,2 to 3,4.
    - Navigate from 1,2 to 3,4.
    - Take me from 1,2 to 3,4.
    - And back?
    - And the way back?
  spread:
    - Which part has the most roads?
    - Which part has the fewest roads?
    - Which part has the least road?
    - Which side has more roads?
    - Which side has more?
    - Are there more roads in the top or the bottom?
    - Where are most of the roads?
    - Where are the roads densest?
    - Where are the roads concentrated?
    - How are the roads distributed?
    - Are the roads evenly spread?
  confidence:
    - Are you sure?
    - How sure are you?
    - How confident are you?
    - How confident are you about the roads?
    - How certain are you of that road?
    - What is the confidence of the roads?
    - What is your confidence score?
    - Which road are you least sure of?
  other:
    - What is this?
    - What else do you see?
    - What is next to the road?
    - What is beside the road?
    - What is at the end of the road?
    - What is between the roads?
    - What surrounds the junction?
    - What does the image show?
    - How are you?
    - How does it work?
    - How do you find roads?
    - How do I save the roads?
    - How are roads made?
    - How big is it?
    - How large is the road?
    - Which is the biggest road?
    - Which is the best road?
    - How small is the junction?
    - What size is the road?
    - What shape is the road?
    - Is the road empty?
    - Is the road clear?
    - Is the road walkable?
    - How far apart are the junctions?
    - What is the distance between the junctions?
    - What is the angle of the junction?
    - Tell me more.
