"""The owner's operations, shared by every front end. They return typed values and never print."""
