"""From what a user wrote to a `Question`, and advice in the user's own flags."""
