"""tbd"""
def add_arguments(parser): pass
