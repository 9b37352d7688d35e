"""What a picture shows: the boxes, arrows and slides of the operations and the neuron view."""
