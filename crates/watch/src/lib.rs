//! Alert rules, leak detection and live metrics, over a stream of rows.
