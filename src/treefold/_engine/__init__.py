"""Run many single calls as few batched ones: record, merge, schedule, execute, differentiate.

A front end describes each kind of call as a `Signature`, writes calls on a `Tape`, and hands them
to an `Executor`. The engine sees integers and tensors; it knows nothing of the model's structure.
"""
