# The six patch encoders on one MVTec texture (Pinon 2024, tables III.1 and III.2)
use: protocols/mvtec
data.batch_size: 100
methods:
  - {name: alaverdyan, extends: paper/sae-textures+encoders/alaverdyan}
  - {name: new1, extends: paper/sae-textures}
  - {name: new2, extends: paper/sae-textures+encoders/new2}
  - {name: residual, extends: paper/sae-textures+encoders/residual}
  - {name: channel, extends: paper/sae-textures+encoders/channel}
  - {name: fully-connected, extends: paper/sae-textures+encoders/fully-connected}
