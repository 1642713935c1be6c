"""What differs between engines, one file for each."""
