"""What a running agent does about its user's task."""
