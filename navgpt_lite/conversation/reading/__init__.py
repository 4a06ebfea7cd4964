"""From a line of English to a `Query`.

line -> mentions (places, numbers and values, taken literally) -> tags (by a language model)
     -> a query, with what the line leaves unsaid from the query before
"""
