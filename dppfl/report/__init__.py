"""What people read of a run: its progress, its status, its verdict, its page and its tables."""
