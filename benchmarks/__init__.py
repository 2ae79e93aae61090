"""Speed and quality, measured against what a user could assemble instead. `make bench` runs the speed ones."""
