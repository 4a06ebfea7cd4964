# Wordings that the question reader is scored on. None of them is among its training wordings.
presence:
  - Would a car find anything to drive on here?
  - any streets in this one
  - Does this patch of land have a road running through it?
  - I can't tell if there's a road. Can you?
  - Is this place roadless?
  - Yes or no - paved roads in view?
  - Do you spot a highway at all?
  - Has anyone built a street in this area?
  - is ther a raod here
  - Let me know whether the photo includes roadways.
  - Could you confirm that at least one lane shows up?
  - Anything road-like down there?
count:
  - What's the road tally for this tile?
  - how many streets r there
  - Give me the total of separate roads.
  - Is it one road or several?
  - Could you count up the lanes and highways for me?
  - Roughly how many roads are we looking at?
  - I'd like to know the number of roadways in the shot.
  - "# of roads?"
  - How many distinct segments did you pick out?
  - Are there more than three streets?
  - Tell me how numerous the roads are.
  - hw many roads
where:
  - Whereabouts do the streets run?
  - Sketch the road layout for me.
  - I need pixel positions for every road.
  - Which part of the picture has the highway?
  - Can you point out the roads?
  - Digitise the street centrelines.
  - wher are the raods
  - Give me the polylines.
  - What path does each road take across the tile?
  - Overlay the road network, please.
  - Start and end points of the streets?
  - Show me exactly how the lanes are laid out.
other:
  - Who wrote The Road Not Taken?
  - How many legs does a spider have?
  - Where is Mount Kilimanjaro?
  - Is there life on Mars?
  - Why do roads get potholes in winter?
  - Thanks, that was useful!
  - Write a haiku about autumn.
  - What did I ask you a moment ago?
  - Explain what a coordinate reference system is.
  - How is asphalt made?
  - Translate "good morning" into German.
  - Can you recommend a book on cartography?
length:
  - How long is that street, end to end?
  - What do the roads measure altogether?
  - Kilometres of roadway in this tile?
  - Tell me the length of the longest lane.
route:
  - What's the quickest drive from the top left to the bottom right?
  - Get me from 10,20 to 200,180.
  - How far is it by road between those two corners?
  - Plan a trip across the tile for me.
