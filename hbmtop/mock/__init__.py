"""A simulated HGX box. It replaces the driver and the server, never the collectors."""
