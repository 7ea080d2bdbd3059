"""What all hosts share."""
