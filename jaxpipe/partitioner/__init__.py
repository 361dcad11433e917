"""From a program with global shapes to one device's, with every collective written out."""
