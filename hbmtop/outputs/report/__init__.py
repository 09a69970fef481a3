"""One HTML page from one recording or two. Only `plots` and `page` need the `report` extra."""
