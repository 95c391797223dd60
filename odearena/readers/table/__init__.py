"""Tables of data, as instruments and spreadsheets save them."""
