"""The replay buffer. It knows no agent."""
