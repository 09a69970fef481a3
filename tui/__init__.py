"""The Textual app. It draws frames; every action is a callable passed in."""
