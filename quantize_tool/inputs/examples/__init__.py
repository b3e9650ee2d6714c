"""Texts, chats and recordings for a model that generates, with any answers that they come with."""
