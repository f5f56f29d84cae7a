"""The programs that are watched. None of them makes a span or sets an attribute."""
