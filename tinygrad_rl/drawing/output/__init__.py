"""A picture as DOT, and from that as SVG, PNG and PDF."""
