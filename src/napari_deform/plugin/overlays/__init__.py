"""What is drawn over an image: lines, surfaces, clouds and colour maps."""
