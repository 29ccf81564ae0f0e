"""Fast implementations that the models call. A test compares each with its plain equivalent."""
