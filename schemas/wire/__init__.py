"""What travels and is stored: events, decisions and their envelope."""
