task: translation
data: {table: pictures.csv, orientation: exif}
model: {args: {width: 2, blocks: 1}}
translation: {adversarial: 0.1, critic_width: 2}
train: {epochs: 2}
