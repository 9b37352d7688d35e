"""Where the parts of a picture go: in columns, or in a strip that is wrapped into rows."""
