"""A sweep as a program, the lab that answers its requests from the store, and what it would cost."""
