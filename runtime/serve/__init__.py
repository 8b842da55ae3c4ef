"""The HTTP server.

A request passes from `app` through `access` to `intake`, which has its protocol read the body and finds its model in
the `catalog`. An `exchange` then leases that model from the `pool`, which loads it if need be, and runs the request on
the model's thread. The protocol writes the answer.
"""
