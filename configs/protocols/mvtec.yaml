# One category of MVTec AD, such as wood or carpet, in colour (Pinon 2024, III.1)
extends: paper/sae-textures
data:
  channels: [image]
  intensity: none
  image_size: 256
  colour: rgb
