"""What the commands audit, train and predict do with a user's files."""
