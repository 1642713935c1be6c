"""Engine settings from arithmetic alone: good ones at once, and where tuning starts from."""
