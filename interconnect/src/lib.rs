//! TPU slice topologies, routing, flows and collectives.
