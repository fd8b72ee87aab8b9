"""What the tools have to say, as blocks that suit both a terminal and a page."""
