"""What a capable user would write without this library."""
