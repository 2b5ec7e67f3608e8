"""A local cluster of real daemons for development, and the demo that runs on one."""
