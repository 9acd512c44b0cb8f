"""The parts that agents are built from. None of them knows an agent."""
