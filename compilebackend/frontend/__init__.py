"""From Dynamo's graph to regions: the fake hook, AOTAutograd, guards and recovery."""
