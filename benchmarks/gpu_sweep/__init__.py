"""`make gpu-sweep`: serve on whatever GPU is at hand, under LoadGen, beside the plan."""
