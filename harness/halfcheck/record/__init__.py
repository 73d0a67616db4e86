"""The step record holds the facts about one optimizer step that the judge decides on."""
