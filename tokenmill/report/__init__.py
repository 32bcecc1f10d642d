"""What a build holds, for people: summary, trace, checks and HTML."""
