"""The parts that a decoder is made of, each as one rank holds it. None knows which model it is in."""
