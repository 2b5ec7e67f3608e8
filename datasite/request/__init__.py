"""The request document, its steps and its status, shared by sites and researchers."""
