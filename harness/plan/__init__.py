"""The planner: step costs, a simulator, and a search over layouts."""
