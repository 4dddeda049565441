"""All that knows about ranks and sharding: messages, and the back ends that carry gradients."""
