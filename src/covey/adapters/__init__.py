"""Other libraries' envs, as covey envs. None of those libraries is imported unless the user names it."""
