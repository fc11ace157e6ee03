"""Tables of paths and labels, as people, spreadsheets and annotation tools write them."""
