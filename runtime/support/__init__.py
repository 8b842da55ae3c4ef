"""Options, progress bars, optional libraries and facts about the machine."""
