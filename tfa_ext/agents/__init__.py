"""RND-PPO, ACKTR, and the policy and return maths they share."""
