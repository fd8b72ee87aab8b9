"""Pages for people. They run no script, load nothing from elsewhere and change nothing.

A page turns the API's answers into the client's replies, so that it can share `views` with the command line.
"""
