"""What people read of a run: its status, its verdict, its page and its tables."""
