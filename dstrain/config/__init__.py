"""Reading, checking and saving configs."""
