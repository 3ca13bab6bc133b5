"""The benchmark behind `minedraft bench`, and the simulator behind `minedraft plan`."""
