"""MLPerf Inference: its rules, LoadGen trials, accuracy and submissions."""
