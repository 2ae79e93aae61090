"""Messages, the catalogue, user state, features and the Feast stores."""
