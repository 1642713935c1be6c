"""One queue for all routers: one of them drives the dispatcher, and the others ask it."""
